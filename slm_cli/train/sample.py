"""The text that a run prints at its end."""

from slm_cli.decode.chat import Conversation
from slm_cli.decode.engine import Engine
from slm_cli.decode.settings import Sampling
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.model.transformer import Transformer
from slm_cli.train.plan import Plan

_SAMPLE_TOKENS = 120
_OPENING_CHARACTERS = 32


def closing_sample(plan: Plan, trained: Transformer) -> str:
    """Some text from the final weights, in a model of its own so that nothing is compiled again."""
    prompt, tokenizer = plan.recipe.log.prompt, plan.data.tokenizer
    model = Transformer.from_weights(plan.config, trained.weights(), trained.head_weight.device)
    engine = Engine(TorchBackend(model), tokenizer)
    sampling = Sampling(
        max_new_tokens=min(_SAMPLE_TOKENS, 2 * plan.config.block_size), seed=plan.hparams.seed
    )
    if not plan.data.is_chat:
        prompt = prompt or _opening(plan)
        return prompt + engine.generate([prompt], sampling)[0].text
    conversation = Conversation(engine, [{"role": "user", "content": prompt or "Hello!"}])
    list(conversation.reply(sampling))
    return "\n".join(f"{message['role']}: {message['content']}" for message in conversation.messages)


def _opening(plan: Plan) -> str:
    """The first few words of the data."""
    corpus = plan.data.corpora[0]
    if corpus.has_sequences:
        return ""
    tokens = min(_OPENING_CHARACTERS, plan.hparams.context // 2)
    line = corpus.tokenizer.decode(corpus.read(0, tokens).tolist()).strip().partition("\n")[0]
    opening = line[:_OPENING_CHARACTERS].rstrip("\ufffd")  # the last character may be cut in two
    return opening.rpartition(" ")[0] or opening
