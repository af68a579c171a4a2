"""Makes Triton's interpreter quicker on kernels that are built from many device functions, and more like a GPU."""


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
