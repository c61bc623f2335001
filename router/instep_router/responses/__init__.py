"""The responses of /v1/responses that are kept, so that a later request can go on from one."""
