"""Miniature models of real architectures, and a benchmark that one can learn in seconds."""

import json

import yaml

CHARACTERS = "0123456789\n ?+=abc"
SPECIAL = ["<eos>", "<bos>", "<end_turn>", "<unk>"]
EOS, BOS, END_TURN = 0, 1, 2
VOCABULARY = 32  # more than the tokenizer has, like a real padded embedding
DENSE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**DENSE, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": ("llama", {**GROUPED, "tie_word_embeddings": True}),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 512}),
    "mixtral": ("mixtral", {**GROUPED, "intermediate_size": 64, "num_local_experts": 4, "router_jitter_noise": 0.5}),
    "qwen2": ("qwen2", {**GROUPED, "hidden_size": 128, "tie_word_embeddings": True}),
    "qwen2_untied": ("qwen2", {**GROUPED, "hidden_size": 128, "tie_word_embeddings": False}),
    "qwen3_untied": ("qwen3", {**GROUPED, "tie_word_embeddings": False}),
    "qwen3_moe": ("qwen3_moe", {**GROUPED, **EXPERTS, "num_experts": 3, "tie_word_embeddings": False}),
    "qwen3_moe_8": ("qwen3_moe", {**GROUPED, **EXPERTS, "num_experts": 8, "tie_word_embeddings": True}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **DENSE,
            **EXPERTS,
            "num_key_value_heads": 4,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "q_lora_rank": 32,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
            "topk_method": "noaux_tc",  # as in the real config; only vLLM reads these two
            "scoring_func": "sigmoid",
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
    ),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 1, "n_head": 2}),
}
SEGMENTED = ["rollout.segments=3", "selection.min_candidates=null", "selection.candidates=32"]  # for `sevens`
TRAINABLE = [kind for kind in ARCHITECTURES if kind not in ("gpt2", "qwen2_untied", "qwen3_moe_8")]


def save_model(kind, folder):
    import torch
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS, "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", bos_token="<bos>", unk_token="<unk>"
    )
    tokenizer.add_tokens(["<end_turn>"], special_tokens=True)
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0]['content'] }}<end_turn>"
    tokenizer.save_pretrained(folder)

    model_type, sizes = ARCHITECTURES[kind.removesuffix("_fp8")]
    ids = {"eos_token_id": EOS, "bos_token_id": BOS, "pad_token_id": EOS}
    config = AutoConfig.for_model(
        model_type, vocab_size=VOCABULARY, max_position_embeddings=1024, initializer_range=0.1, **ids, **sizes
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "mlp.gate.weight")):  # zero by default, which would hide a lost one
            tensor.normal_(std=0.1)
    # Sampling settings that an engine must ignore, and a second stop id that it must not.
    model.generation_config = GenerationConfig(do_sample=True, top_k=2, top_p=0.5, eos_token_id=[EOS, END_TURN])
    model.save_pretrained(folder)
    if kind.endswith("_fp8"):
        store_in_fp8(folder)
    return folder


def store_in_fp8(folder, block=(24, 32)):
    """As DeepSeek-V3 is stored, but in small blocks that divide neither the rows nor a shard's evenly."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        weight = tensors[name]
        scales = 0.002 + 0.004 * torch.rand(-(-len(weight) // block[0]), -(-weight.shape[1] // block[1]))
        spread = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
        tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    quantisation = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": quantisation}))


def shrunk(benchmark_file, model, *changes):
    """Overrides under which any shipped recipe makes three steps on a miniature model."""
    data = [f"data.{split}={benchmark_file.with_name(f'{split}.jsonl')}" for split in ("train", "eval")]
    settings = [
        *(
            "division=open",
            "seed=1",
            "max_steps=3",
            "prompts_per_step=6",
            "prompt.template={question}",
            "eval.first_samples=9999",
            f"model.name={model}",
            *data,
        ),
        *("data.max_prompt_tokens=128", "system.micro_batch_tokens=384"),  # the warm-up fills both
        *("rollout.max_new_tokens=8", "verifier.extract=last_number", "optimizer.learning_rate=0.001", "eval.target=1"),
    ]
    return last_of_each_key(*settings, *changes)


def last_of_each_key(*settings):
    return list({setting.partition("=")[0]: setting for setting in settings}.values())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def save_benchmark(folder, model):
    rows = [{"question": f"{a}+{b}?", "answer": "7"} for a in range(10) for b in range(6)]
    settings = {
        "benchmark": "sevens",
        "division": "open",
        "seed": 1,
        "max_steps": 40,
        "prompts_per_step": 4,
        "model": {"name": str(model)},
        "data": {
            "train": str(write_rows(folder / "train.jsonl", rows[13:])),
            "eval": str(write_rows(folder / "eval.jsonl", rows[:13])),  # a prime number of them
            "max_prompt_tokens": 64,
        },
        "rollout": {"max_new_tokens": 6, "stop_at_newline": True},
        "verifier": {"extract": "last_number"},
        "selection": {"group_size": 4, "candidates": 64, "min_candidates": 16, "bounds": [0, 1]},
        "optimizer": {"learning_rate": 0.0003},
        "eval": {"target": 0.9, "every_samples": 32},
        "system": {"engine": "transformers", "precision": "fp32"},
    }
    (folder / "sevens.yaml").write_text(yaml.safe_dump(settings))
    return folder / "sevens.yaml"
