"""The HTTP library of the installed `huggingface_hub`, whose sessions and errors pass through here.

It is `httpx2` from release 2 on, and `httpx` before. Levanter, among others, holds it at release 1.
"""

import typing

import huggingface_hub

if typing.TYPE_CHECKING or not huggingface_hub.__version__.startswith("1."):
    from huggingface_hub.utils import httpx
else:
    import httpx

__all__ = ["httpx"]
