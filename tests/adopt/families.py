"""Tiny random models of transformers' families, built from their default configurations."""

import warnings
from contextlib import suppress

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto import modeling_auto as auto

TASKS = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
VOCABULARY = 131
MOST_PARAMETERS = 20_000_000

# The names under which configurations keep each size.
SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size "
    "vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "d_embed input_embedding_size output_embedding_size lru_width attention_hidden_size "
    "pooler_hidden_size true_hidden_size intra_bottleneck_size embedding_dim",
    48: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff "
    "d_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size head_dim "
    "d_kv d_head v_head_dim kv_lora_rank q_lora_rank kv_channels expert_ffn_hidden_size "
    "hidden_size_per_layer_input global_head_dim linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size chunk_size "
    "mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_encoder_layers num_decoder_layers num_attention_heads n_head n_heads num_heads "
    "num_key_value_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok "
    "num_encoder_attention_heads num_decoder_attention_heads moe_topk moe_k "
    "linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = "num_key_value_heads", "vocab_size"  # even where the default is None


def shrunk(settings):
    """The changes that make a configuration small, and free of dropout."""
    changes = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            changes[name] = value | shrunk(value)
        elif name in SIZE_OF and (type(value) is int or name in NEEDED):
            changes[name] = SIZE_OF[name]
        elif "drop" in name and type(value) is float:
            changes[name] = 0.0
        elif name.endswith("token_id") and type(value) is int:
            changes[name] = min(value, 3)
        elif name.endswith("layer_types") and isinstance(value, list):
            changes[name] = [value[0], value[-1]]
    return changes


def configurations(family, options):
    kind = transformers.CONFIG_MAPPING[family]
    changes = shrunk(kind().to_dict())
    # Some configurations work these out for themselves, and some refuse to be told.
    derived = "head_dim", "layer_types", "mlp_layer_types"
    for left_out in (), derived:
        with suppress(Exception):
            yield kind(**{k: v for k, v in changes.items() if k not in left_out} | options)


def batch(rows=2, length=8):
    tokens = torch.randint(4, VOCABULARY, (rows, length))
    labels = torch.randint(4, VOCABULARY, (rows, length))
    labels[0, -3:] = -100
    return {"input_ids": tokens, "labels": labels}


def perturbed(model):
    """Ones and zeros in the norms and biases would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    return model


def build(task, family, **options):
    """A model that can take a training step, or None if the family does not build small."""
    transformers.logging.set_verbosity_error()
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kind = getattr(transformers, TASKS[task][family])
        for config in configurations(family, options):
            with suppress(Exception):
                for name in "pad_token_id", "decoder_start_token_id":
                    if getattr(config, name, None) is None:
                        setattr(config, name, 0)
                with torch.device("meta"):
                    size = sum(each.numel() for each in kind(config).parameters())
                if size <= MOST_PARAMETERS:
                    model = perturbed(kind(config).float()).train()
                    (loss := model(**batch()).loss).backward()
                    model.zero_grad()
                    if loss.isfinite():
                        return model
    return None


def word_tokenizer(words):
    """Its first word stands for unknown ones, and ends and pads a text."""
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=words[0], pad_token=words[0]
    )
