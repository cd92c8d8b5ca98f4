"""Whose fault a failed build is."""


class BuildError(Exception):
    """The solution cannot be built anywhere: the contest would record COMPILE_ERROR."""


class MissingTool(Exception):
    """This machine lacks a compiler, a package or a GPU. The message gives the remedy."""
