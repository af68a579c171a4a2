"""Makes Triton's interpreter quicker on kernels that are built from many device functions, and more like a card."""

import ctypes

import torch


def patch_once_per_launch():
    """The interpreter patches all of triton.language again at every device function's call. Once is enough."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def fresh_launch(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch


def launch_by_address(monkeypatch):
    """Makes a launch return what a card's does: a kernel that can be launched again, with addresses for its tensors."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    class Compiled:
        def __init__(self, function, arguments):
            self.function, self.readers = function, [_reader(argument) for argument in arguments]

        def __getitem__(self, grid):
            def launch(*arguments, stream):
                tensors = (read(argument) for read, argument in zip(self.readers, arguments, strict=True))
                run(self.function, *tensors, grid=grid, warmup=False)

            return launch

    def run_and_compile(function, *args, grid, warmup, **kwargs):
        run(function, *args, grid=grid, warmup=warmup, **kwargs)
        return Compiled(function, [*args, *(kwargs[name] for name in function.arg_names[len(args) :])])

    monkeypatch.setattr(InterpretedFunction, "run", run_and_compile)


def _reader(argument):
    """Turns an address into a tensor like `argument`, without keeping `argument` alive."""
    if isinstance(argument, tuple):
        readers, make = [_reader(part) for part in argument], getattr(type(argument), "_make", tuple)
        return lambda parts: make(read(part) for read, part in zip(readers, parts, strict=True))
    if not isinstance(argument, torch.Tensor):
        return lambda value: value
    dtype, count = argument.dtype, argument.numel()
    size = dtype.itemsize * (1 + sum((n - 1) * step for n, step in zip(argument.shape, argument.stride(), strict=True)))
    if not count:
        return lambda _: torch.empty(0, dtype=dtype)
    return lambda address: torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
