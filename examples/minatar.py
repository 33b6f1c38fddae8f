"""The agent of dqn.py, with a convolutional network, on one of gymnax's MinAtar games."""

import argparse

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from dqn import DQN, SAMPLERS, run
from jax import Array

GAMES = "Asterix", "Breakout", "Freeway", "SpaceInvaders"


class ConvNet(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # A 3x3 convolution, as a dense layer on patches: on CPUs, nn.Conv is slow inside a scan.
        patches = [x[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
        x = nn.relu(nn.Dense(16)(jnp.concatenate(patches, -1)))
        x = nn.relu(nn.LayerNorm()(nn.Dense(128)(x.reshape(len(x), -1))))
        return nn.Dense(self.num_actions)(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", choices=GAMES, default="Breakout")
    parser.add_argument("--sampler", choices=SAMPLERS, default="proportional")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000, help="gradient steps")
    parser.add_argument("--out", default="minatar.png", help="where the learning curve goes")
    args = parser.parse_args()

    agent = DQN(
        env=gymnax.make(f"{args.game}-MinAtar")[0],
        network=ConvNet,
        steps=args.steps,
        n_step=3,
        learning_rate=5e-4,
        target_rate=0.005,
    )
    env_steps, returns = run(agent, SAMPLERS[args.sampler], args.seed)
    baseline = agent.baseline(jax.random.key(args.seed))
    print(f"final mean return over 100 episodes: {returns[-1]:.1f}")
    print(f"random policy over 1000 episodes: {baseline:.2f}")

    _, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    ax.plot(env_steps, returns, marker=".", label=f"3-step DQN, {args.sampler} replay")
    ax.axhline(baseline, color="gray", linestyle="--", label="random policy")
    ax.set(xlabel="environment steps", ylabel="mean evaluation return")
    ax.set_title(f"MinAtar {args.game}, seed {args.seed}")
    ax.legend()
    plt.savefig(args.out)
    print(f"learning curve: {args.out}")


if __name__ == "__main__":
    main()
