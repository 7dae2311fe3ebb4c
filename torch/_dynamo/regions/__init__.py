"""The regions that Dynamo makes by itself."""
