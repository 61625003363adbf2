"""The names by which torch and transformers initialise and store tensors."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn

from shardplan.compat import stored_weights


def test_torchs_modules_and_transformers_models_initialise_by_the_methods_named():
    attention, (public, private) = nn.MultiheadAttention(4, 1), stored_weights.RESET_METHODS
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4)
    linear = nn.Linear(4, 4)
    for tensor, initialise in (
        (linear.weight, getattr(linear, public)),
        (attention.in_proj_weight, getattr(attention, private)),
        (
            linear.weight,
            lambda: getattr(transformers.GPT2Model(config), stored_weights.INIT_EACH_METHOD)(linear),
        ),
    ):
        tensor.detach().fill_(torch.nan)
        initialise()
        assert tensor.isfinite().all()


def test_persistent_buffers_are_those_of_the_state_dict():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("derived", torch.ones(1), persistent=False)
    persistent = [name for name, _ in module.named_buffers() if stored_weights.is_persistent(module, name)]
    assert persistent == list(module.state_dict()) == ["kept"]


def test_transformers_says_which_keys_it_ignores_renames_and_converts():
    with torch.device("meta"):
        gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        mixtral = transformers.MixtralModel(transformers.MixtralConfig(num_hidden_layers=1))
    assert any("attn" in key for module in gpt2.modules() for key in stored_weights.ignorable_keys(module))
    renamings, converters = stored_weights.load_conversions(mixtral)
    assert "0.mlp.gate" in [each.rename_source_key("0.block_sparse_moe.gate")[0] for each in renamings]
    assert {type(each.operations[0]).__name__ for each in converters} == {"MergeModulelist"}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoints_metadata_names_only_what_is_listed(tmp_path):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    with open(tmp_path / ".metadata", "rb") as file:
        Noting(file).load()
    listed = {(module, name) for module, names in stored_weights.METADATA_NAMES.items() for name in names}
    assert {pair for pair in named if not pair[0].startswith("pathlib")} <= listed
    assert {pair for pair in listed if pair[0] != "torch"} <= named
