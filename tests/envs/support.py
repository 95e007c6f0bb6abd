import hashlib

SMALL = {"episodes": "builtin:3", "max_steps": 3, "camera_size": "48x32", "seed": 5}
SCRIPT = ["Walk<forward><fast>", "Turn<left><37>", "Walk<forward><slow>"]


async def play(env, episode, actions=SCRIPT, before_step=lambda step: None):
    """Returns a digest of each image, and the metrics."""
    observation, info = await env.reset(options={"episode": episode})
    images = [observation["image"]]
    for step, action in enumerate(actions):
        before_step(step)
        observation, *_, info = await env.step(action)
        images.append(observation["image"])
    return [hashlib.sha256(image).hexdigest() for image in images], info.get("metrics")
