"""How replicas find and talk to each other: service discovery, framed TCP connections and their messages."""
