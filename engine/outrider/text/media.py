"""The parts of a message that are not text. A multimodal checkpoint serves only its text decoder."""

# Their types in OpenAI's, Anthropic's, vLLM's and transformers' messages.
MEDIA_PARTS = (
    *("image", "image_url", "input_image", "image_embeds", "image_pil", "computer_screenshot"),
    *("audio", "audio_url", "input_audio", "audio_embeds"),
    *("video", "video_url", "input_video"),
    *("file", "input_file"),
)
TEXT_ONLY = "this server runs only a model's text decoder, and reads no images, audio, video or files"
