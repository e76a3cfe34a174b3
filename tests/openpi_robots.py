"""Robots that use the real `openpi-client`. It pins an old NumPy, so `drive` runs this file in its environment."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

PYTHON = Path(__file__).parents[1] / ".venv/openpi/bin/python"


def drive(robot, url, folder, **arrays):
    """What the function `robot` returns for those arrays."""
    from support import unavailable

    if not PYTHON.exists():
        unavailable("openpi-client is not installed in .venv/openpi")
    np.savez(folder / "given.npz", **arrays)
    command = [PYTHON, __file__, robot.__name__, url, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env={"no_proxy": "127.0.0.1"})
    assert done.returncode == 0, done.stderr
    return dict(np.load(folder / "returned.npz"))


def connect(url, key=None):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    return WebsocketClientPolicy(url, api_key=key)


def libero_request(images, state, prompt):
    from openpi_client.image_tools import resize_with_pad

    front, wrist = resize_with_pad(images, 224, 224)
    return {"observation/image": front, "observation/wrist_image": wrist, "observation/state": state, "prompt": prompt}


def libero(url, images, state, prompt, key):
    client = connect(url, str(key))
    answers = [client.infer(libero_request(images, state, str(prompt))) for _ in range(2)]
    return {"actions": answers[0]["actions"], "fps": client.get_server_metadata()["fps"], **answers[1]["server_timing"]}


def aloha(url, state, **cameras):
    from openpi_client.action_chunk_broker import ActionChunkBroker
    from openpi_client.image_tools import resize_with_pad

    client = connect(url)
    images = {name: resize_with_pad(image, 224, 224).transpose(2, 0, 1) for name, image in cameras.items()}
    broker = ActionChunkBroker(client, action_horizon=25)
    actions = [broker.infer({"state": state, "images": images})["actions"] for _ in range(25)]
    # The robot tests the pose for truth, which an array would not allow.
    return {"actions": actions, "reset_pose": client.get_server_metadata()["reset_pose"] or None}


def droid(url, exterior, wrist, joints, gripper, prompt):
    """Asks for a chunk, with the keys and types of openpi's `examples/droid/main.py`."""
    from openpi_client.image_tools import resize_with_pad

    client = connect(url)
    request = {
        "observation/exterior_image_1_left": resize_with_pad(exterior, 224, 224),
        "observation/wrist_image_left": resize_with_pad(wrist, 224, 224),
        "observation/joint_position": np.array(joints.tolist()),
        "observation/gripper_position": np.array([float(gripper)]),
        "prompt": str(prompt),
    }
    return {"actions": client.infer(request)["actions"], "horizon": client.get_server_metadata()["action_horizon"]}


def crowd(url, images, states, prompts, each):
    """Eight robots make `each` good requests apiece, among bad ones and hang-ups."""
    from openpi_client.msgpack_numpy import packb

    def robot(number):
        draw, client, answers, refused = random.Random(number), connect(url), [], 0
        while len(answers) < each:
            which, luck = draw.randrange(len(states)), draw.random()
            request = libero_request(images[which], states[which], str(prompts[which])) | {"seed": which}
            if luck < 0.05:
                client._ws.send(packb(request))
                client._ws.close_socket()
                client = connect(url)
            elif luck < 0.1:
                client._ws.send(draw.choice(["text", draw.randbytes(50), packb(request)[:-9]]))
                assert isinstance(client._ws.recv(), str)
                refused += 1
            elif luck < 0.15:
                with suppress(RuntimeError):
                    client.infer(request | {draw.choice(list(request)): np.full(8, np.nan)})
                    raise AssertionError("a bad request was answered")
                refused += 1
            else:
                answer = client.infer(request)
                answers.append((which, answer["actions"], answer["server_timing"]["batch"], refused))
        client._ws.close()
        return answers

    with ThreadPoolExecutor(8) as pool:
        answers = [answer for answers in pool.map(robot, range(8)) for answer in answers]
    return dict(zip(["which", "actions", "batch", "refused"], zip(*answers, strict=True), strict=True))


if __name__ == "__main__":
    name, address, place = sys.argv[1:]
    np.savez(f"{place}/returned.npz", **globals()[name](address, **np.load(f"{place}/given.npz")))
