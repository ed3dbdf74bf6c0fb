"""Every use of what PyTorch and CPython keep private.

Private names are looked up when they are first used, never when the package is imported, so a
rename in a new PyTorch breaks only the feature that needs the name. `dispatch`, `foreign_patches`
and `inductor_patches` subclass or wrap private classes, and are imported only when they are needed.
"""
