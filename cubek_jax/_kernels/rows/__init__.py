"""The reduction, softmax and norm kernels share this code for walking along rows."""
