"""The workings of `OuterLoop`."""
