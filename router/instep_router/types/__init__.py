"""The request and the events that all frontends share."""
