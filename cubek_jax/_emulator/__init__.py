"""The emulator runs any PTX kernel on the CPU, and checks it more strictly than a GPU does."""
