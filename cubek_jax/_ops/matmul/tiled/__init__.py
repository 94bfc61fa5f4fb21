"""The matmul's selector and kernels, with a folder for each kind of tile."""
