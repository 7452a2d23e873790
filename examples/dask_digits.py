"""Train the digit classifier on Dask workers: each takes a shard of every batch."""

import argparse
import time
from functools import partial

import cloudpickle
import common
import dask_cluster
import digits
import numpy as np

import convgrad as cg
from convgrad import nn, optim, train

WIDTH = 16


def shard_step(shard, seed, network, state):
    """On a worker: a shard's loss, then its gradients and batch statistics by name."""
    images, labels = shard
    model = network(WIDTH, np.random.default_rng(seed))  # the seed picks what drops out
    model.load_state_dict(state)
    loss = nn.CrossEntropyLoss()(model(cg.Tensor(images)), labels)
    loss.backward()
    gradients = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    return loss.item(), gradients | {name: b.numpy() for name, b in model.named_buffers()}


def step(client, model, optimizer, batch, shards, rng):
    """Average the shards in a fixed order, so that it does not matter which worker ran which."""
    shards = min(shards, len(batch[1]))
    pieces = list(zip(*(np.array_split(array, shards) for array in batch), strict=True))
    seeds = rng.integers(2**32, size=shards).tolist()
    task = partial(shard_step, network=digits.network, state=model.state_dict())
    futures = client.map(task, pieces, seeds, pure=False)
    losses, results = zip(*client.gather(futures), strict=True)
    sizes = [len(labels) for _, labels in pieces]

    def mean(name):
        values = [result[name] for result in results]
        return np.average(values, axis=0, weights=sizes).astype(values[0].dtype)

    for name, parameter in model.named_parameters():
        parameter.grad = cg.Tensor(mean(name))
    optimizer.step()
    model.load_state_dict({name: mean(name) for name, _ in model.named_buffers()}, strict=False)
    return np.average(losses, weights=sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    dask_cluster.add_options(parser, memory_limit="1GiB")
    parser.add_argument("--shards", type=common.positive, default=2, help="tasks for each batch")
    parser.add_argument("--batch-size", type=common.positive, default=128)
    parser.add_argument("--epochs", type=common.positive, default=4)
    parser.add_argument("--limit", type=common.positive, help="use at most so many examples")
    parser.add_argument("--seed", type=int, default=0, help="picks the weights and the batches")
    args = parser.parse_args()

    # Workers elsewhere have convgrad but not this folder, so the network's code goes with the task.
    cloudpickle.register_pickle_by_value(digits)
    training, (images, labels) = common.digits(args.limit)
    rng = np.random.default_rng(args.seed)
    model = digits.network(WIDTH, rng)
    optimizer = optim.AdamW(model.parameters(), lr=2e-3)
    batches = train.Batches(*training, batch_size=args.batch_size, rng=rng)
    with dask_cluster.connect(args) as client:
        start = time.perf_counter()
        for epoch in range(1, args.epochs + 1):
            losses = [step(client, model, optimizer, batch, args.shards, rng) for batch in batches]
            accuracy = train.accuracy(train.predict(model, images), labels)
            print(
                f"Epoch {epoch}: loss {np.mean(losses):.3f}, held-out accuracy {accuracy:.1%} "
                f"({time.perf_counter() - start:.1f} s)"
            )


if __name__ == "__main__":
    main()
