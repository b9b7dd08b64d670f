"""What the requests for models and for data sets on the Hugging Face hub have in common."""

TIMEOUT_SECONDS = 10


def refusal(error: Exception, wanted: str) -> str | None:
    """Return a clause for a message, if the error says that the hub lacks or hides what is `wanted`."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status not in (401, 403, 404):
        return None
    return f"the Hugging Face hub has no such {wanted}, or shows it only after `hf auth login` (HTTP status {status})"
