"""Loaded by Schemathesis, which follows what it lists to what it can delete."""

import os

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    """Had it revoked the token that it runs with, every later request would be refused."""
    if case.path == "/v1/tokens/{id}" and case.path_parameters.get("id") == os.environ["OWN_TOKEN_ID"]:
        case.path_parameters["id"] = "0" * 12
