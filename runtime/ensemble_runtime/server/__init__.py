"""The one server program: `pod` assembles what it serves, `http` and `grpc` expose that."""
