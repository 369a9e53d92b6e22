"""The routes that a model's server and the fronts both know."""

COMPLETIONS, CHAT, RESPONSES, MESSAGES = GENERATING = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
)
COUNT_TOKENS, TOKENIZE, UPSTREAM_TOKENIZE, DETOKENIZE = TOKENIZING = (
    "/v1/messages/count_tokens",
    "/tokenize",
    "/_internal/tokenize",
    "/detokenize",
)
MODELS, MODEL = "/v1/models", "/v1/models/{name:path}"
RESPONSE = "/v1/responses/{response_id}"
CONVERSATION = "/_internal/conversations/{response_id}"  # A stored response's, for a front to pass on.
OPEN = "/health", "/"  # They need no key.
