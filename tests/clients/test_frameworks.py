import importlib
from typing import Literal

import agents
import litellm
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai import OpenAIEmbedding

from tests.chats import ask

QUESTION = "What is the capital of France?"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France."]


class Place(pydantic.BaseModel):
    city: Literal["Paris"]


async def test_the_agents_sdk_hands_off_and_calls_a_tool():
    asked = []

    @agents.function_tool
    def get_weather(city: Literal["Paris"]) -> str:
        """Gets the weather."""
        asked.append(city)
        return "Sunny"

    must_call = agents.ModelSettings(tool_choice="required")  # A model this small would not.
    expert = agents.Agent("weather", model="chat", tools=[get_weather], model_settings=must_call)
    triage = agents.Agent("triage", model="chat", handoffs=[expert], model_settings=must_call)
    result = await agents.Runner.run(triage, "What is the weather in Paris?")
    assert result.last_agent is expert and asked[0] == "Paris" and result.final_output
    streamed = agents.Runner.run_streamed(agents.Agent("a", model="chat", output_type=Place), "Hi")
    assert [event async for event in streamed.stream_events()]
    assert streamed.final_output == Place(city="Paris")


async def test_pydantic_ai_answers_and_fills_a_model():
    agent = pydantic_ai.Agent("openai-responses:chat")
    first = await agent.run(QUESTION)
    assert "Paris" in first.output
    typed = await agent.run("Again.", message_history=first.all_messages(), output_type=Place)
    assert typed.output == Place(city="Paris")


def test_langchain_chats_and_is_told_how_to_embed():
    chat = ChatOpenAI(model="chat")
    assert "Paris" in "".join(chunk.content for chunk in chat.stream(QUESTION))
    assert chat.with_structured_output(Place).invoke(QUESTION) == Place(city="Paris")
    (call,) = chat.bind_tools([Place], tool_choice="any").invoke(QUESTION).tool_calls
    assert call["args"] == {"city": "Paris"}
    # This loads LiteLLM's copy of tiktoken's vocabulary, which LangChain would otherwise download.
    importlib.import_module("litellm.litellm_core_utils.default_encoding")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings().embed_query(QUESTION)
    assert len(OpenAIEmbeddings(check_embedding_ctx_length=False).embed_query(QUESTION)) == 384


def test_llamaindex_indexes_chunks_that_are_longer_than_the_models_limit(url):
    documents = [Document(text=f"{text} " * 150) for text in DOCUMENTS]
    index = VectorStoreIndex.from_documents(
        documents, embed_model=OpenAIEmbedding(api_base=f"{url}/v1")
    )
    assert "Paris" in index.as_retriever().retrieve(QUESTION)[0].text


def test_litellm_falls_back_to_a_longer_context():
    def route(name, key):
        return {"model_name": name, "litellm_params": {"model": "openai/chat", "api_key": key}}

    routes = [route("short", "short-key"), route("long", "team-key")]
    router = litellm.Router(routes, context_window_fallbacks=[{"short": ["long"]}])
    answer = router.completion("short", ask("Think well. " * 20 + QUESTION))
    assert answer.usage.prompt_tokens > 40


def test_litellm_sends_its_own_answer_back():
    first = litellm.completion("openai/chat", ask(QUESTION), temperature=0).choices[0].message
    turns = [*ask(QUESTION), first, *ask("Name that city again.")]
    assert litellm.completion("openai/chat", turns, max_tokens=3).usage.completion_tokens


def test_litellm_speaks_responses_messages_and_rerank(url):
    assert "Paris" in litellm.responses(QUESTION, "openai/chat").output[0].content[0].text
    options = {"api_base": url, "api_key": "team-key"}
    answer = litellm.completion("anthropic/chat", ask(QUESTION), **options)
    assert "Paris" in answer.choices[0].message.content
    for provider in "cohere", "jina_ai", "hosted_vllm":
        ranked = litellm.rerank(f"{provider}/ranker", QUESTION, DOCUMENTS, **options)
        assert [result["index"] for result in ranked.results] == [1, 0]
