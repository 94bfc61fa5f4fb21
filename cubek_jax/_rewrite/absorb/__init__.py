"""Fits each call to its neighbours, just before a program is lowered.

XLA cannot fuse anything into a kernel, so whatever feeds a call or follows it would go through
device memory. A call here absorbs the neighbours that its kernel can do, and `"auto"` leaves to XLA
a call that would still lose. All derivatives have been taken by then, so gradients gain too, and a
rewritten call needs no derivative rule.
"""
