from tests.engine import real_templates
from tests.engine.preparers import QUIET
from warmlane_engine.backend.model import Model
from warmlane_engine.input.tokenizer import Tokenizer


@QUIET
def test_only_the_spaces_that_sentencepiece_adds_are_taken_off():
    with Model(real_templates.MODELS / "ggml-vocab-llama-spm.gguf", load="vocabulary") as model:
        vocabulary = model.vocabulary()
        for text in "Hello , wörld 🦊\n", "a</s>b c</s></s>", "  a</s> b ", "":
            assert vocabulary.decode(Tokenizer(vocabulary).encode_raw(text)) == f"<s>{text}"
