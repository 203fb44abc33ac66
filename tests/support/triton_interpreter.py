"""Spares Triton's interpreter the work that changes no result, which is about half of its time."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


def speed_up():
    # It computes each integer operation a second time for an assertion, which it drops unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds its table of types anew for each value.
    numpy_type = cache(interpreter._get_np_dtype)
    uncached = interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda kind: (uncached if kind.scalar.is_ptr() else numpy_type)(kind.scalar)

    # Each call of a function within a kernel patches the language again, though a patch lasts until the launch ends.
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_for = set()

    def patch_once(function):
        if function.__module__ in patched_for:
            return None
        patched_for.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched_for.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
