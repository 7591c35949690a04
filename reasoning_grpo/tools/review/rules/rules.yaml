# Our rules, in mlperf-logging's format. They stand in for its closed_common.yaml and
# open_common.yaml, which admit only the official benchmarks; its common.yaml runs unchanged.
# Rules that follow from the config are in run_rules.py.

- KEY:
    NAME: submission_benchmark
    REQ: EXACTLY_ONE

- KEY:
    NAME: seed
    REQ: EXACTLY_ONE
    CHECK: " is_integer(v['value']) "

- KEY:
    NAME: global_batch_size
    REQ: EXACTLY_ONE

- KEY:
    NAME: gradient_accumulation_steps
    REQ: EXACTLY_ONE
    CHECK: " v['value'] > 0 "

- KEY:
    NAME: opt_name
    REQ: EXACTLY_ONE
    CHECK: " v['value'] == 'adamw' "

- KEY:
    NAME: opt_learning_rate_decay_schedule
    REQ: EXACTLY_ONE
    CHECK: " v['value'] == 'constant' "

- KEY:
    NAME: master_weight_precision
    REQ: EXACTLY_ONE
    CHECK: " v['value'] == 'fp32' "

- KEY:
    NAME: generation_backend
    REQ: EXACTLY_ONE
    CHECK: " v['value'] != '' "

- KEY:
    NAME: verifier_version
    REQ: EXACTLY_ONE

- KEY:
    NAME: train_data_sha256
    REQ: EXACTLY_ONE

- KEY:
    NAME: eval_data_sha256
    REQ: EXACTLY_ONE
