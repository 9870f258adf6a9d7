"""Streams: data that is read in lanes, each by one worker, and whose cursors commit with the step."""
