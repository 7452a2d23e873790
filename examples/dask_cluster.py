"""What the Dask examples share: a cluster on this machine, or a connection to one elsewhere."""

from contextlib import contextmanager

from distributed import Client, LocalCluster


def add_options(parser, memory_limit):
    parser.add_argument("--scheduler", help="the address of a running cluster's scheduler")
    parser.add_argument("--workers", type=int, default=2, help="the size of the local cluster")
    parser.add_argument("--memory-limit", default=memory_limit, help="for each local worker")


@contextmanager
def connect(args):
    if args.scheduler:
        with Client(args.scheduler) as client:
            yield client
        return
    cluster = LocalCluster(
        n_workers=args.workers,
        threads_per_worker=1,
        memory_limit=args.memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client:
        yield client
