"""As a program, one of six ranks: experts divided two ways, and their rows three ways, which divides none of them."""

import sys
from pathlib import Path

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.job import join_job
from tests import plain
from tests.distributed.traffic import note_traffic
from tests.training.four_ranks import IN_TURN, TWO_BY_TWO, assert_fp8_is_scaled
from tests.training.parity import assert_same_gradient, assert_same_updates

if __name__ == "__main__":
    traffic, llama, deepseek, fp8 = map(Path, sys.argv[1:])
    with join_job(SystemConfig(precision="fp32")) as job:
        settings = ["loss.kl_weight=0.3", "system.activation_checkpointing=true", *IN_TURN]
        assert_same_gradient(deepseek, job, plain.ragged_groups(), TWO_BY_TWO, *settings)
        assert_same_updates(deepseek, job, TWO_BY_TWO)
        assert_fp8_is_scaled(fp8, job, TWO_BY_TWO)
        note_traffic(llama, job, traffic)
