"""Feeding and fusing: how a loop gets its batches through the device.

`Source` reads a dataset over epochs, `Feed` stacks batches into `Window`s, an executor (`Fused` or
`Stepwise`) runs part of a window in one call, and `Drive` keeps a few such calls in flight. `Cuts` says where
a call must end, `pace` how much work to queue, and `EarlyCalls` holds that of the loops to come. `Session`
holds what the loops of one run share, and `Lockstep` keeps the processes of a job together. `Meter` books
the time, and `postmortem` explains a NaN.
"""
