"""OpenAI's stored responses, and messages seen as its items."""
