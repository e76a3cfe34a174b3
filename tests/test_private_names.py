"""Names inside libraries that wamkit assigns to. If one went away, the assignment would succeed and do nothing."""

import inspect
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from wamkit.pipeline.model.compile import FOR_ANY_ROWS


def test_deepspeed_skips_its_shared_memory_extension_by_compatible_ops():
    import deepspeed
    from deepspeed.comm.torch import build_shm_op

    assert isinstance(deepspeed.ops.__compatible_ops__, dict)
    assert "deepspeed.ops.__compatible_ops__" in inspect.getsource(build_shm_op)


def test_zero_2_looks_for_overflow_in_check_overflow_and_again_in_the_norm():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    step = inspect.getsource(DeepSpeedZeroOptimizer.step)
    assert callable(DeepSpeedZeroOptimizer.check_overflow)
    assert "self.check_overflow(" in step
    assert "self._global_grad_norm =" in step


def test_zero_3_takes_overflow_from_an_attribute_that_check_overflow_sets():
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

    assert "\n        self._overflow_check_and_loss_scale_update(update_scale=False)\n" in inspect.getsource(Stage3)
    assert "self.overflow =" in inspect.getsource(Stage3._check_overflow)


def test_zero_links_adams_state_again_once_its_flag_is_cleared():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    link = inspect.getsource(DeepSpeedZeroOptimizer._lazy_init_hp_params_optimizer_state)
    assert "if not self._hp_optimizer_states_linked:" in link


def test_deepspeed_knows_a_split_weight_by_tensor_model_parallel():
    from deepspeed.runtime.utils import is_model_parallel_parameter

    weight = nn.Parameter(torch.zeros(1))
    assert not is_model_parallel_parameter(weight)
    weight.tensor_model_parallel = True
    assert is_model_parallel_parameter(weight)


def test_deepspeed_remembers_its_groups_in_mpu_and_world_group():
    from deepspeed.utils import groups

    assert "mpu" in vars(groups)
    assert "if _WORLD_GROUP is None:" in inspect.getsource(groups._clone_world_group)


def test_deepspeed_knows_each_zero_option():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    from wamkit.configs.load import load_settings
    from wamkit.pipeline.training.deepspeed_setup import deepspeed_config
    from wamkit.pipeline.training.schedule import Batching

    config = deepspeed_config(load_settings("libero-24gb"), Batching(1, 1, 1), torch.device("cuda"))
    known = {field.alias or name for name, field in DeepSpeedZeroConfig.model_fields.items()}
    assert config["zero_optimization"].keys() <= known


def test_the_compiler_has_the_options_that_we_set():
    assert isinstance(torch._dynamo.config.recompile_limit, int)
    assert FOR_ANY_ROWS.keys() <= set(torch._inductor.list_options())


def test_torchdynamo_disable_still_turns_the_compiler_off():
    program = "import torch; print(torch.compile(lambda: torch.compiler.is_compiling(), backend='eager')())"
    done = subprocess.run(["env", "TORCHDYNAMO_DISABLE=1", sys.executable, "-c", program], capture_output=True)
    assert done.stdout.split() == [b"False"], done.stderr


@pytest.mark.slow
def test_robosuites_sensors_still_go_by_what_libero_sets():
    if not (package := find_spec("robosuite")):
        pytest.skip("LIBERO is not installed")
    source = Path(package.origin).with_name("utils").joinpath("observables.py").read_text()
    assert "if self._enabled:" in source
    assert "self._time_since_last_sample += " in source
    assert "not self._sampled" in source
