import pytest
import typer

from foredraft.errors import SetupError
from foredraft_cli.flag_groups import RouterFlags
from foredraft_cli.router_settings import API_KEY_VARIABLE, flatten_lists, parse_length, read_chat_template

TEMPLATE = "{% for m in messages %}» {{ m.content }}{% endfor %}"


def test_lengths_have_decimal_and_binary_suffixes():
    texts = ("4096", "32k", "32K", "25.6k", "1M", "auto", "-1")
    assert list(map(parse_length, texts)) == [4096, 32_000, 32_768, 25_600, 1 << 20, None, None]


@pytest.mark.parametrize("text", ["", "0", "1", "-5", "1.5", "32kb", "0.3K", "nan"])
def test_other_lengths_are_refused(text):
    with pytest.raises(typer.BadParameter, match="whole number"):
        parse_length(text)


def test_a_length_beyond_the_models_is_refused(target):
    RouterFlags(max_model_len=512).check_length(target)
    with pytest.raises(SetupError, match="is 513, but the model's context is 512"):
        RouterFlags(max_model_len=513).check_length(target)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_is_a_file_or_the_text_itself(tmp_path, encoding):
    (path := tmp_path / "chat.jinja").write_text(TEMPLATE, encoding)
    assert read_chat_template(str(path)) == read_chat_template(TEMPLATE) == TEMPLATE
    assert read_chat_template(TEMPLATE * 200) == TEMPLATE * 200
    with pytest.raises(SetupError, match="No such file"):
        read_chat_template(f"{path}2")


def test_flags_go_before_our_variable_and_that_before_vllms(monkeypatch, tmp_path):
    monkeypatch.setenv("FOREDRAFT_API_KEY", "a-clients")
    assert RouterFlags().read_keys() == []
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert RouterFlags().read_keys() == ["theirs"]
    monkeypatch.setenv(API_KEY_VARIABLE, "one two\n")
    assert RouterFlags().read_keys() == ["one", "two"]
    assert RouterFlags(api_key=["flag"]).read_keys() == ["flag"]
    assert RouterFlags(api_keys=tmp_path).read_keys() == []


def test_only_a_long_key_opens_the_router_beyond_loopback():
    assert RouterFlags(api_key=["k" * 16], host="0.0.0.0").endpoints()[1].insecure
    assert RouterFlags(api_key=["short"]).endpoints()
    with pytest.raises(SetupError, match="at least 16"):
        RouterFlags(api_key=["k" * 16, "short"], host="0.0.0.0").endpoints()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"api_key": [""]}, "one or more printable"),
        ({"api_key": ["key"], "api_keys": "keys.toml"}, "exclude each other"),
        ({"port": 8000}, "--http-port is for HTTP"),
        ({"allow_credentials": True}, "until --allowed-origins"),
        ({"allowed_origins": ["*"], "allow_credentials": True}, "name each origin"),
        ({"allowed_origins": ["https://app.example.com/"]}, "without a path"),
    ],
)
def test_flags_that_would_not_do_what_they_say_are_refused(given, cause):
    with pytest.raises(SetupError, match=cause):
        RouterFlags(**given).endpoints()
        RouterFlags(**given).cors()


@pytest.mark.parametrize("text", ["[*]", "[]", "[1]"])
def test_a_bad_list_is_refused(text):
    with pytest.raises(typer.BadParameter):
        flatten_lists([text])
