"""The settings of gpt-oss's files."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import Config, dense_config


def gpt_oss(file: GgufFile) -> Config:
    config = dense_config(file, "gpt_oss")
    if config["rope_parameters"]["rope_type"] == "yarn":
        # Not stored. The published models do not round YaRN's range, though llama.cpp does.
        config["rope_parameters"]["truncate"] = False
    return config | {
        "intermediate_size": file.size(".expert_feed_forward_length"),
        "num_local_experts": file.size(".expert_count"),
        "num_experts_per_tok": file.size(".expert_used_count"),
        "sliding_window": file.size(".attention.sliding_window"),
    }
