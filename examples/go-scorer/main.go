// Command go-scorer applies a linear policy head to embeddings, with the standard library alone.
//
//	echo '[3, 4]' | go-scorer head.json
//	{"probs":[0.23147521650098238,0.7685247834990175],"flagged":true}
//
// This file speaks the line protocol of `headcheck policy conform`. A service needs only head.go.
package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
)

const maxLineBytes = 16 << 20 // a Scanner's own limit of 64 KiB is about 3,000 numbers

func answer(head *Head, line []byte) error {
	var embedding Vector
	if err := json.Unmarshal(line, &embedding); err != nil {
		return err
	}
	score, err := head.Score(embedding)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(score)
}

func run(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	head, err := ParseHead(data)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, maxLineBytes)
	for number := 1; lines.Scan(); number++ {
		if err := answer(head, lines.Bytes()); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	return lines.Err()
}

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: go-scorer HEAD.json < embeddings.jsonl")
		os.Exit(2)
	}
	if err := run(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, "go-scorer:", err)
		os.Exit(2)
	}
}
