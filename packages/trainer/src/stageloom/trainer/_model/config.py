"""The `model` section. The keys that size a from-scratch model are those of transformers' LlamaConfig."""

from dataclasses import dataclass, field
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._config.load import not_a_key
from stageloom.trainer._user_code import is_named

#: What a user's function is given, if its parameters name them.
OFFERED_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
    "dropout",
)
#: fp4 is for the checkpoints that are in it, as bitsandbytes' default leaves them.
QUANTIZED = ("nf4", "int8", "fp4")
#: Of a model that is trained on images, and what can be done to each.
PARTS, _WAYS = ("tower", "projector", "language_model"), ("frozen", "lora", "full")


@dataclass
class ModelConfig:
    """The model to train. docs/models.md describes the ways to give one.

    `model.name` replaces the sizes that are marked as for a model from scratch.
    """

    #: A local folder or, if there is no folder of that name, a model on the Hugging Face hub. It may be a
    #: [peft adapter](docs/lora.md#going-on-from-an-adapter). To start from a run's result,
    #: [export](docs/models.md#export) it, or use `checkpoint.init_from`.
    name: str | None = None
    #: A branch, tag or commit of a hub model and its tokenizer. Null is `main`. A run stays on the commit that it
    #: started from.
    revision: str | None = None
    #: Take only the architecture and the tokenizer of `model.name`, and initialise the weights as transformers does.
    from_scratch: bool = False
    #: Changes to the `config.json` of `model.name`, such as `model.overrides.rope_parameters.factor=4`. The model from
    #: scratch takes the `rope_` settings.
    overrides: dict[str, Any] = field(default_factory=dict)
    #: `nf4`, `int8` or `fp4` quantises the frozen weights under LoRA, which is [QLoRA](docs/lora.md#qlora). Null keeps
    #: the checkpoint's form.
    quantize: str | None = None
    #: Special tokens to [add to the tokenizer](docs/lora.md#new-tokens), such as `<think>,</think>`.
    new_tokens: list[str] = field(default_factory=list)
    #: A function that returns [your own model's blocks](docs/models.md#your-own-model).
    function: str | None = None
    #: For a model from scratch: the number of layers. The model has two more blocks than layers: the embedding, and the
    #: final norm with the head.
    num_hidden_layers: int = 6
    #: The decoder's layers, for the T5 that a `hiddens` section builds from scratch. Null is `model.num_hidden_layers`,
    #: which sizes the encoder.
    num_decoder_layers: int | None = None
    #: For a model from scratch: its width, which is a multiple of twice the number of heads.
    hidden_size: int = 128
    #: For a model from scratch: the MLP's width. Null is 8/3 of the hidden size, rounded up to a multiple of 32.
    intermediate_size: int | None = None
    #: For a model from scratch: the number of query heads.
    num_attention_heads: int = 4
    #: For a model from scratch: the number of key-value heads. Null is one for each query head.
    num_key_value_heads: int | None = None
    #: For a model from scratch: share the embedding with the head, across ranks if need be.
    tie_word_embeddings: bool = False
    #: Replaces every dropout rate in the model's config. Null keeps the rates. Objectives on pairs always run without
    #: dropout.
    dropout: float | None = 0.0
    #: The weight of the load-balancing loss of a mixture of experts. Null is `router_aux_loss_coef` from the model's
    #: config.
    balancing_weight: float | None = None
    #: How far a step moves a [router's balancing biases](docs/experts.md). Null is 0.001 from scratch and 0 for
    #: pretrained weights, and a resumed run keeps its own.
    bias_rate: float | None = None
    #: Run the layers under [`torch.compile`](docs/training.md#compiling).
    compile: bool = False
    #: A rank above 0 turns [LoRA](docs/lora.md) on. LoRA needs pretrained weights.
    lora_rank: int = 0
    #: LoRA's alpha. Null is twice the rank.
    lora_alpha: float | None = None
    #: Dropout on the adapters' inputs.
    lora_dropout: float = 0.0
    #: [The modules that get adapters](docs/lora.md#targets), such as `q_proj,v_proj` or `all-linear,experts`. Empty is
    #: `all-linear`.
    lora_targets: list[str] = field(default_factory=list)
    #: The ids of the tokens whose rows in the embedding and the head are trained too. Null finds
    #: [those that the base never learnt](docs/lora.md#new-tokens), and `[]` is none of them.
    lora_tokens: list[int] | None = None
    #: Modules that are trained whole, such as `embed_tokens,lm_head`.
    lora_modules_to_save: list[str] = field(default_factory=list)
    #: Use rsLoRA, which divides alpha by the square root of the rank and not by the rank.
    lora_rslora: bool = False
    #: Use DoRA, which trains each output's magnitude apart from its direction.
    lora_dora: bool = False
    #: The folder or hub name of a [peft adapter to continue training](docs/lora.md#going-on-from-an-adapter).
    lora_adapter: str | None = None
    #: That adapter's branch, tag or commit on the hub.
    lora_adapter_revision: str | None = None
    # A job fills in this and the next two if its data has images, and only then.
    #: For data with [images](docs/images.md#what-is-trained), how the vision tower is trained: `frozen`, `lora` or
    #: `full`. Null is `frozen`, or `full` from scratch.
    tower: str | None = None
    #: The same for the projector. Null is `full`, or `frozen` with `model.lora_rank`.
    projector: str | None = None
    #: The same for the language model. Null is `full`, or `lora` with `model.lora_rank`.
    language_model: str | None = None
    #: With them, each part's paths.
    parts: Any = not_a_key()
    #: The Trainer's blocks or function, in place of what `function` names.
    given: Any = not_a_key()

    @property
    def is_pretrained(self) -> bool:
        return bool(self.name) and not self.from_scratch

    @property
    def is_built(self) -> bool:
        """Whether the Trainer was given modules, and not a function."""
        return hasattr(self.given, "named_parameters") or not (self.given is None or callable(self.given))

    def given_module(self) -> Any:
        """Those modules as one, with the names that a run gives their weights."""
        from torch import nn

        return self.given if isinstance(self.given, nn.Module) else nn.ModuleList(self.given)

    def check(self) -> None:
        self._check_source()
        self._check_sizes()
        self._check_lora()
        for part in (part for part in PARTS if getattr(self, part) is not None):
            setattr(self, part, choose(f"model.{part}", getattr(self, part), _WAYS))
        if self.compile and self.quantize:
            raise UsageError("model.compile cannot trace the weights of model.quantize. Leave one of them out.")
        if self.dropout is not None:
            check_range("model.dropout", self.dropout, 0, 0.99)
        if self.balancing_weight is not None:
            check_range("model.balancing_weight", self.balancing_weight, 0)
        if self.bias_rate is not None:
            check_range("model.bias_rate", self.bias_rate, 0, 1)
        if self.bias_rate and self.lora_rank:
            raise UsageError("model.bias_rate changes the routers' biases, which an adapter cannot hold. Leave it out.")

    def check_parts(self) -> None:
        """Once they are filled in."""
        ways = {part: getattr(self, part) for part in PARTS}
        named = ", ".join(f"model.{part}={way}" for part, way in ways.items())
        if set(ways.values()) == {"frozen"}:
            raise UsageError(f"{named} leave nothing to train")
        if bool(self.lora_rank) != ("lora" in ways.values()):
            raise UsageError(f"{named}: model.lora_rank and a part that is set to lora each need the other")
        if self.from_scratch and "frozen" in ways.values():
            raise UsageError(f"{named}: with model.from_scratch, a part that is frozen would stay random")
        if self.language_model == "frozen" and (self.new_tokens or self.lora_tokens or self.bias_rate):
            raise UsageError(f"{named}: new tokens and the routers' biases are the language model's, which is frozen")
        if self.language_model == "full" and self.quantize:
            raise UsageError(f"{named}: model.quantize freezes the language model")

    def _check_source(self) -> None:
        self.name, self.function = ((value or "").strip() or None for value in (self.name, self.function))
        self.revision = (self.revision or "").strip() or None
        if self.name and self.function:
            raise UsageError(
                "model.name and model.function both name a model; set one of them to null. "
                "To use a named model's tokenizer with your own, set data.tokenizer."
            )
        if self.function and not is_named(self.function):
            raise UsageError(f"model.function={self.function} must be FILE.py:FUNCTION or MODULE:FUNCTION")

    def _check_sizes(self) -> None:
        hidden, heads = self.hidden_size, self.num_attention_heads
        check_range("model.num_hidden_layers", self.num_hidden_layers, 1, 1024)
        if self.num_decoder_layers is not None:
            check_range("model.num_decoder_layers", self.num_decoder_layers, 1, 1024)
        check_range("model.hidden_size", hidden, 2, 1 << 17)
        check_range("model.num_attention_heads", heads, 1, 1 << 12)
        if self.intermediate_size is not None:
            check_range("model.intermediate_size", self.intermediate_size, 1, 1 << 20)
        if self.name or self.function:
            return
        if hidden % (2 * heads):
            raise UsageError(
                f"model.hidden_size={hidden} must be a multiple of {2 * heads}, twice model.num_attention_heads, "
                "since rotary embeddings need heads of an even size"
            )
        if (shared := self.num_key_value_heads) is not None and (shared < 1 or heads % shared):
            raise UsageError(f"model.num_key_value_heads={shared} must divide model.num_attention_heads={heads}")

    def _check_lora(self) -> None:
        check_range("model.lora_rank", self.lora_rank, 0, 1 << 14)
        check_range("model.lora_dropout", self.lora_dropout, 0, 0.99)
        if self.lora_alpha is not None:
            check_range("model.lora_alpha", self.lora_alpha, 1e-6)
        for token in self.lora_tokens or ():
            check_range("model.lora_tokens", token, 0, 1 << 31)
        self.lora_tokens = self.lora_tokens and sorted(set(self.lora_tokens))
        if self.quantize is not None:
            self.quantize = choose("model.quantize", self.quantize, QUANTIZED)
        self.lora_adapter = (self.lora_adapter or "").strip() or None
        tuned = self.lora_alpha, self.lora_dropout, self.lora_targets, self.lora_tokens, self.lora_modules_to_save
        if not (self.lora_rank or self.lora_adapter) and any((*tuned, self.lora_rslora, self.lora_dora)):
            raise UsageError("model.lora_alpha and the other lora_ keys need model.lora_rank, such as 16")
        if self.lora_adapter_revision and not self.lora_adapter:
            raise UsageError("model.lora_adapter_revision needs model.lora_adapter")
        if self.from_scratch or self.function or not (self.name or self.lora_adapter):
            for key in (key for key in ("lora_rank", "lora_adapter", "quantize") if getattr(self, key)):
                raise UsageError(f"model.{key} adapts a pretrained model; set model.name, without model.from_scratch")
