# /// script
# dependencies = ["sb3-contrib==2.9.2", "stable-baselines3==2.9.2"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a recurrent PPO agent on a CartPole whose velocities are hidden."""

import gymnasium as gym
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def hide_velocities(env):
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


env = make_vec_env("CartPole-v1", n_envs=2, seed=0, wrapper_class=hide_velocities)
agent = RecurrentPPO(
    "MlpLstmPolicy",
    env,
    learning_rate=1e-3,
    n_steps=32,
    batch_size=32,
    n_epochs=3,
    policy_kwargs={"net_arch": [16], "lstm_hidden_size": 16},
    seed=0,
    device="cpu",
)
agent.learn(total_timesteps=256)

reward, _ = evaluate_policy(agent, env, n_eval_episodes=2)
size = torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach().norm()
print(f"result {reward:.6g} {size:.6g}")
