# %%
from importlib import metadata, util

SOURCE = ""  # jaxreplay's git URL, "git+https://...", or an uploaded wheel, "file:///content/..."
JAX = " ".join(f"{name}=={metadata.version(name)}" for name in ("jax", "jaxlib"))  # stays as it is
if not util.find_spec("jaxreplay"):
    assert SOURCE, "Set SOURCE, and run this cell again."
    # %pip install -q "jaxreplay @ {SOURCE}" gymnasium matplotlib optax seaborn {JAX}
    # gymnax works with Colab's Gymnasium, but asks for an older one.
    # %pip install -q --no-deps "gymnax>=1.1"
