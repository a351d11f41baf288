package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
)

// Head is a linear policy head, as `headcheck policy fit` exports it.
type Head struct {
	EmbeddingModel string             `json:"embedding_model"`
	Dim            int                `json:"dim"`
	Classes        []string           `json:"classes"`
	W              []Vector           `json:"W"`
	B              Vector             `json:"b"`
	Threshold      float64            `json:"threshold"`
	Metrics        map[string]float64 `json:"metrics"`
}

// Score holds a probability for each class. Flagged says that the last reaches the threshold.
type Score struct {
	Probs   []float64 `json:"probs"`
	Flagged bool      `json:"flagged"`
}

// Vector is a JSON array of numbers.
type Vector []float64

// UnmarshalJSON refuses null, which is how JavaScript writes NaN and which Go would read as 0.
func (v *Vector) UnmarshalJSON(data []byte) error {
	if bytes.Contains(data, []byte("null")) {
		return errors.New("null is not a number")
	}
	return json.Unmarshal(data, (*[]float64)(v))
}

// ParseHead reads an exported head. An unknown key may belong to a later format, so it is refused.
func ParseHead(data []byte) (*Head, error) {
	head := Head{Threshold: -1} // so that a missing threshold is not taken for 0
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(data, []byte("\ufeff"))))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&head); err != nil {
		return nil, err
	}
	switch classes := len(head.Classes); {
	case decoder.More():
		return nil, errors.New("there is more after the head")
	case head.EmbeddingModel == "" || head.Dim < 1:
		return nil, errors.New("a head needs an embedding_model and a dim of at least 1")
	case classes < 2 || len(head.W) != classes || len(head.B) != classes:
		return nil, errors.New("a head needs two or more classes, with a row of W and a b for each")
	case head.Threshold < 0 || head.Threshold > 1:
		return nil, errors.New("a head needs a threshold from 0 to 1")
	}
	for _, row := range head.W {
		if len(row) != head.Dim {
			return nil, fmt.Errorf("a row of W has %d weights, but dim is %d", len(row), head.Dim)
		}
	}
	return &head, nil
}

// Score gives softmax(W u + b), where u is the embedding divided by its length.
func (head *Head) Score(embedding []float64) (Score, error) {
	if len(embedding) != head.Dim {
		return Score{}, fmt.Errorf("the embedding has %d entries, but the head reads %d", len(embedding), head.Dim)
	}
	u := unit(embedding)
	logits := make([]float64, len(head.W))
	for class, row := range head.W {
		for i, weight := range row {
			logits[class] += weight * u[i]
		}
		logits[class] += head.B[class]
	}
	probs := softmax(logits)
	last := probs[len(probs)-1]
	if math.IsNaN(last) { // NaN is under no threshold and over none, so it would pass as unflagged
		return Score{}, errors.New("the embedding is not finite, or the weights overflow")
	}
	return Score{Probs: probs, Flagged: last >= head.Threshold}, nil
}

// unit divides e by its length. A zero vector stays zero.
func unit(e []float64) []float64 {
	largest := 0.0
	for _, x := range e {
		largest = math.Max(largest, math.Abs(x))
	}
	u := make([]float64, len(e))
	if largest == 0 {
		return u
	}
	// Bring the largest entry to 1 before squaring: 1e300 squared overflows, and 1e-300 squared is 0.
	squares := 0.0
	for i, x := range e {
		u[i] = x / largest
		squares += u[i] * u[i]
	}
	length := math.Sqrt(squares)
	for i := range u {
		u[i] /= length
	}
	return u
}

// softmax subtracts the largest logit first, so that no exponential overflows.
func softmax(logits []float64) []float64 {
	largest := math.Inf(-1)
	for _, z := range logits {
		largest = math.Max(largest, z)
	}
	probs, total := make([]float64, len(logits)), 0.0
	for i, z := range logits {
		probs[i] = math.Exp(z - largest)
		total += probs[i]
	}
	for i := range probs {
		probs[i] /= total
	}
	return probs
}
