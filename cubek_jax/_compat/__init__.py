"""Every private JAX name, and every difference between JAX versions but those in `_versions.py`.

Each file is imported by the part that needs it, so a JAX release that breaks one costs only that
part. Plain XLA needs `tracing`, `lowering`, `sharding`, `callbacks` and `compiling` alone.
"""
