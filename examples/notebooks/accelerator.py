# %% [markdown]
# # Check jaxreplay on your GPU or TPU
#
# Choose an accelerator under Runtime, and run all cells. They check each storage and sampler
# against a naive model, and race whole steps against flashbax. The checks live in the repository,
# so set its URL first.

# %%
import sys
from importlib import metadata, util

REPOSITORY = ""  # jaxreplay's git URL, "https://..."
JAX = " ".join(f"{name}=={metadata.version(name)}" for name in ("jax", "jaxlib"))  # stays as it is
if not util.find_spec("jaxreplay"):
    assert REPOSITORY, "Set REPOSITORY, and run this cell again."
    # !git clone -q {REPOSITORY} checkout
    # %pip install -q "./checkout[accelerator]" {JAX}
    sys.path.insert(0, "checkout")

# %%
import jax  # noqa: E402
from IPython.display import Markdown  # noqa: E402

from benchmarks import accelerator  # noqa: E402

table = accelerator.report(quick=jax.default_backend() == "cpu")
assert "FAILED" not in table, table
Markdown(table)
