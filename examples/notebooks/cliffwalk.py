# %% [markdown]
# # Blind Cliffwalk
#
# This is the motivating experiment of Schaul et al. 2016, "Prioritized Experience Replay".
#
# A chain has `n` states. In each, one action leads on and the other ends the episode. Only the end
# of the chain pays, so among the `2 ** (n + 1) - 2` transitions of all action sequences, one has a
# reward. Q-learning replays one transition at a time, until its values are right.
#
# Uniform replay spends nearly all its updates on transitions that teach nothing. Prioritized replay
# goes back to those whose error was large.

# %%
from blind_cliffwalk import experiment, report

# %% [markdown]
# ## The experiment
#
# The seeds run in one `vmap`, with a buffer each. Lines are medians and bands are ranges. Try a
# smaller `ALPHA`, which weakens prioritization, or a longer chain.

# %%
import matplotlib.pyplot as plt

LONGEST, SEEDS, ALPHA = 11, 11, 1.0

_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
report(experiment(LONGEST, SEEDS, ALPHA, bias=False), "tabular", axes[0])
report(experiment(LONGEST, SEEDS, ALPHA, bias=True), "linear", axes[1])
plt.show()

# %% [markdown]
# The gain is smaller than in the paper. Read by eye, its linear agent needs about 190,000 updates
# at this size under uniform replay, 9,300 under proportional and 6,500 under rank-based.
#
# Most of the gap is in uniform replay, and our count is what this setup should give. The rewarded
# transition is drawn once in 4,094 updates, and each draw closes a quarter of its error. So 40,000
# updates are about 10 draws, which leave 6% of it. The paper's count would be 46 draws. We have not
# found which of its details differs.
#
# The paper also has rank-based clearly ahead of proportional, and here they are close. Every
# transition starts at the top priority, so both counts include about one pass over the buffer.
