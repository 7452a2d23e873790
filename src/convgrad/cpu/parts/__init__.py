"""The pieces from which an algorithm writes its program: problems, boxes, tiles, weights, sums."""
