"""Find the live instances of a class.

SB3's ``predict`` receives an array and no env. This is how it finds the vector env that produced the array, without
patching SB3's classes.
"""

import gc


def _list_subclasses(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(subclass for child in children for subclass in _list_subclasses(child))]


def find_instances[T](base: type[T]) -> list[T]:
    """Return every instance of ``base`` in this process. It scans the heap, so call it once per env, not per step."""
    classes = _list_subclasses(base)
    return [referrer for referrer in gc.get_referrers(*classes) if type(referrer) in classes]
