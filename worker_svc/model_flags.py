"""The flags that change how a model presents itself, and not what it computes."""

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import Model
from worker_svc.settings import WorkerSettings


def apply_model_flags(model: Model, settings: WorkerSettings) -> None:
    model.aliases.extend(filter(None, map(str.strip, (settings.served_model_aliases or "").split(","))))
    model.call_format, model.reasoning_format = settings.tool_call_parser or "", settings.reasoning_parser or ""
    if path := settings.chat_template:
        try:
            template = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read --chat-template {path}: {getattr(error, 'strerror', error)}") from None
        _check_template(template, f"--chat-template {path}")
        model.chat_templates.clear()
        model.chat_templates["default"] = template


def _check_template(template: str, place: str) -> None:
    """Now, since otherwise every chat would fail later."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    if "messages" not in template:
        raise StartupError(f"{place} is not a chat template: it never uses messages")
    try:
        _compile_jinja_template(template)
    except TemplateSyntaxError as error:
        raise StartupError(f"{place} is invalid at line {error.lineno}: {error.message}") from None
