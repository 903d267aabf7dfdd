import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax.checkpoint.files import read_header
from dsv4_jax.checkpoint.hashing import describe, hash_shards, join_hashes
from dsv4_jax.checkpoint.loading.shards import by_device


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {tensor.name: tensor.read() for file in files for tensor in read_header(file)}


def bits(tree):
    """Copies, for comparing. The keys of the result also tell the structure."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    named = {jax.tree_util.keystr(path): np.array(x) for path, x in leaves}
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in named.items()} | {"": structure}


def fingerprint(tree):
    """All that the tiers' keys take from a tree of arrays."""
    tree = jax.tree.map(jnp.asarray, tree)
    return describe(tree), join_hashes(hash_shards(tree, by_device(tree)))


def differing(first, second):
    """The names under which two results of `bits` differ."""
    return [name for name in first | second if first.get(name) != second.get(name)]
