"""Our kernels, a folder to each family, over `common`.

An entry is packed from the files that it reaches, moved into one folder. So import relatively and from
modules, since no `__init__.py` is packed, and give the files that one entry reaches different names.
"""
