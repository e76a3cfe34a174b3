"""On the stand-in: prints the counts of two calls of a policy. Usage: acting.py MODEL ENCODERS [ROBOT]"""

import json
import sys

import null_cuda

from wamkit.pipeline import Policy
from wamkit.pipeline.bench.shapes import random_observation


def main(model, encoders, robot=None):
    policy, calls = Policy.from_pretrained(model, encoders=encoders, robot=robot), []
    for number in range(2):
        before = null_cuda.counts()
        actions = policy.act(*random_observation(policy.spec, number))
        assert actions.shape == (32, policy.spec.inputs.action_dim)
        calls.append((null_cuda.counts() - before)._asdict())
    print(json.dumps(calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
