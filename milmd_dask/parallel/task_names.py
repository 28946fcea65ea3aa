"""Task names: content-addressed where a job can resume, and otherwise unique."""

import pickle
import uuid
from contextlib import suppress
from hashlib import sha256
from types import SimpleNamespace

import dask.array as da
from dask.delayed import Delayed
from dask.task_spec import DataNode

CONTENT_KEY_PREFIX = "milmd-"  # marks a graph input whose name changes with its content
CACHED_KEY_INFIX = "cached-"  # marks a graph input whose blocks are in the client's memory


def wrap_constant(value: object, by_content: bool = True) -> Delayed:
    """Return ``value`` as one graph node that many tasks can share. ``by_content`` lets a job resume."""
    key = make_unique_name("constant")
    if by_content:
        with suppress(pickle.PicklingError, AttributeError, ValueError):  # a lambda, or a reference cycle
            key = f"{CONTENT_KEY_PREFIX}constant-{compute_digest(value)}"
    return Delayed(key, {key: DataNode(key, value)})


def compute_digest(value: object) -> str:
    """Return a hash of the content of ``value`` that is equal in every process."""
    digest = sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = True  # no memo, so that equal values give equal bytes whichever objects they share
    pickler.dump(value)
    return digest.hexdigest()[:32]


def is_content_addressed(array: object) -> bool:
    """Return whether ``array`` is a Dask array whose name changes with the content of any of its inputs."""
    return isinstance(array, da.Array) and all(
        str(name).removeprefix("original-").startswith(CONTENT_KEY_PREFIX)
        for name, dependencies in array.dask.dependencies.items()
        if not dependencies
    )


def measure_cached_bytes(array: da.Array) -> int:
    """Return the size of the blocks in the client's memory that the graph of ``array`` starts from."""
    layers = (
        layer
        for name, layer in array.dask.layers.items()
        if str(name).removeprefix(CONTENT_KEY_PREFIX).startswith(CACHED_KEY_INFIX)
    )
    return sum(node.value.nbytes for layer in layers for node in layer.values() if isinstance(node, DataNode))


def make_unique_name(prefix: str) -> str:
    """Return a random task name, which matches no earlier result."""
    return f"{prefix}-{uuid.uuid4().hex}"
