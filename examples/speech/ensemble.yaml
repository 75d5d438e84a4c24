# Whisper writes down what a recording says, and a classifier judges its sentiment.
#
# ensemblectl run examples/speech/ensemble.yaml
# ensemblectl infer http://127.0.0.1:8000 audio=@examples/speech/review.flac
#
# The voice of review.flac is eSpeak NG's.
apiVersion: ensembleserving.io/v1alpha1
kind: EnsembleService
metadata: {name: speech}
spec:
  models:
    - {name: whisper, uri: "hf://openai/whisper-tiny"}
    - name: sentiment
      uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
      options: {truncate: true}           # a long recording is judged by its start
  steps:
    - {name: transcribe, model: whisper}
    - {name: judge, model: sentiment, inputs: {text: transcribe.text}}
  outputs: {text: transcribe.text, probs: judge.probs}
