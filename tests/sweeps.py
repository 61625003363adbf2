"""Splits a large sweep between the cases of a test, so that each item runs once."""


def share(items, index, count):
    """Every `count`-th item. The cases that take each `index` cover all items between them."""
    return list(items)[index % count :: count]
