from tests.processes import warmlane


def test_generate_streams_to_stdout_and_reports_speed_on_stderr(stack):
    flags = ["--address", stack.address, "--temperature", 0]
    result = warmlane("generate", "-", *flags, input="What is the capital of France?")
    assert result.stdout == "The capital of France is Paris.\n"
    assert "tokens/s" in result.stderr


def test_chat_sends_the_earlier_turns(stack):
    before = len(stack.logs("request finished", rpc="GenerateStream", status="OK"))
    result = warmlane("chat", "--address", stack.address, "--max-new-tokens", 8, input="Hi\n\nHi\n")
    assert result.stderr.count("tokens/s") == 2
    first, second = stack.logs("request finished", rpc="GenerateStream", status="OK")[before:]
    assert second["prompt_tokens"] > first["prompt_tokens"] + first["generated_tokens"]
