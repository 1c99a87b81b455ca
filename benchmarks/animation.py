"""Render an agent and its adaptive version side by side, while the condition jumps.

MUJOCO_GL=osmesa python benchmarks/animation.py CRITIC OUT.gif SEED NAME=VALUE...
"""

import sys

import mujoco
import numpy as np
from PIL import Image, ImageDraw

from sb3_sca import Controller, load_critic
from sb3_sca.models.adapters.factory import make_env

STEPS = 640
JUMP_STEP = 160
STEPS_PER_FRAME = 8
FRAME_SIZE = (260, 180)
critic = load_critic(sys.argv[1])
output_path = sys.argv[2]
seed = int(sys.argv[3])
eta_after_jump = {name: float(value) for name, value in (argument.split("=") for argument in sys.argv[4:])}
model = critic.model
controller = Controller(critic)


def get_agent_action(observation):
    return model.unscale_action(critic.get_initial_action(observation[None], model.space.nominal_theta[None])[0])


def render_episode(title, act):
    task = model.task.replace(
        env_kwargs={"render_mode": "rgb_array", "camera_name": "track", "width": FRAME_SIZE[0], "height": FRAME_SIZE[1]}
    )
    env = make_env(task, schedule={"kind": "abrupt", "at": JUMP_STEP, "before": {}, "after": eta_after_jump})
    observation = env.reset(seed=seed)[0]
    episode_return = 0.0
    fallen = False
    frames = []
    for k in range(STEPS):
        observation, reward, terminated, _, _ = env.step(np.zeros(model.n_action) if fallen else act(observation))
        episode_return = episode_return + reward * (not fallen)
        fallen = fallen or terminated
        if k % STEPS_PER_FRAME == 0:
            mujoco.mj_forward(env.unwrapped.model, env.unwrapped.data)
            frame = Image.fromarray(env.render())
            frames.append(frame)
            draw = ImageDraw.Draw(frame)
            draw.rectangle((0, 0, FRAME_SIZE[0], 27), "black")
            draw.text((4, 1), f"{title}: return {episode_return:.0f}", "white")
            draw.text(
                (4, 14),
                ", ".join(sys.argv[4:]) if k >= JUMP_STEP else "as trained",
                "orange" if k >= JUMP_STEP else "white",
            )
    env.close()
    print(title, episode_return)
    return frames


pairs = zip(render_episode("Your agent", get_agent_action), render_episode("With sb3-sca", controller.act), strict=True)
frames = [Image.fromarray(np.hstack(pair)).quantize(64, dither=Image.Dither.NONE) for pair in pairs]
frames[0].save(
    output_path,
    save_all=True,
    append_images=frames[1:],
    duration=1000 * STEPS_PER_FRAME * model.metadata.period,
    loop=0,
)
